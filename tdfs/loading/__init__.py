"""Which sample each rank reads when, and where to go on after a restart."""
