"""Makes a reference for what a script turned out to train on."""
