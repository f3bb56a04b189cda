"""Every use of private API, by subsystem, so that a new torch can break only this folder."""
