"""3-D images: their geometry, their file formats, and the masks that are drawn on them."""
