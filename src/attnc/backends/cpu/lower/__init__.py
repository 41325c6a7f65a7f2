"""From tile IR to lane IR: fuse, orient, place, plan, vectorize. Any tile program will do."""
