"""What `mesh=` refuses. Process groups that it takes are tested with the frameworks."""

import pytest

from internal_metrics import Monitor

from ..toys import Nano


@pytest.mark.parametrize(
    ("mesh", "error", "text"),
    [
        (2, TypeError, "DeviceMesh, or process groups by name"),
        ({"heads": None}, ValueError, "Name the groups dp, tp"),
        ({"tp": 2}, TypeError, "process group that this rank is in"),
        ({"tp": None, "tensor": None}, ValueError, "two groups for one kind"),
    ],
)
def test_a_bad_mesh(mesh, error, text):
    with pytest.raises(error, match=text):
        Monitor(Nano(layers=1), mesh=mesh)
