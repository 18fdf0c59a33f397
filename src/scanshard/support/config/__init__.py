"""The options of each command, and the config file that holds them."""
