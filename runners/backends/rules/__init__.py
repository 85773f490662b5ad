"""Rules about options that planning applies too, so without torch."""
