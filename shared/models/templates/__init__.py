"""Files that an export gets as they are. Nothing in fedmq imports them."""
