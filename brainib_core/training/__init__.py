"""What a site computes for one job, and the hardware that it runs on."""
