"""Whatever runs a model: finding its blocks, loading one, calibration data and the replay."""
