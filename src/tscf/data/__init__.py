"""Users' containers in and out: arrays, names and times, labels and gaps."""
