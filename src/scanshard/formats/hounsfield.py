"""Facts of the Hounsfield scale."""

AIR = -1024  # the floor of a scanner's range; anything lower is padding
