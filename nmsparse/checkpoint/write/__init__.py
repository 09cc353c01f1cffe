"""Making a checkpoint out of sight, verifying it, and moving it into place."""
