"""What every other part builds on: arrays, argument checks and the scheme."""
