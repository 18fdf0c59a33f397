"""The public functions that join the layers below into one command each."""
