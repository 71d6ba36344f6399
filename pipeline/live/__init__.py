"""Running against a clock. Nothing here opens a device, so all of it runs on a simulated one."""
