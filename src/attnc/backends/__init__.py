"""From tile IR to code. Any tile program will do."""
