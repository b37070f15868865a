"""Where stages run: choosing a device, its sessions and executors, and timing them."""
