"""The commands that use a run, or prepare for one."""
