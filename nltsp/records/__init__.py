"""Records of trials: ours, other tuners' logs, and offline training on both."""
