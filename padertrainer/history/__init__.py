"""The files by which a run can be looked at and reached from outside. They need no user's code."""
