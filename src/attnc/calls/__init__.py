"""From a caller's arrays and options to a checked `Call`. All input is refused here or nowhere."""
