"""One function for each costly operation. Only these test the device, or choose a kernel."""
