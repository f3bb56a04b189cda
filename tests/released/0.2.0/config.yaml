# Spelled as loosely as the release allows.
Interval: 050
preset: Light
attn-entropy: yes
weights: "false"
include: model.layers.[0-3]
exclude: ["*.mlp"]
tag_prefix: internal/
peak_tflops: 1e3
on_alert: save
thresholds:
  attn_logit: 200
  patience: 5
