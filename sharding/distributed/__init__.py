"""The processes of a job: their devices, their messages, and the watchdog that ends a hung one."""
