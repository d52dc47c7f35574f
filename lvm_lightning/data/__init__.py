"""The way from a user's file to batches of tensors. This package is private.

A table passes once through five stages, and each stage imports only the earlier ones:

    files/      read     a file becomes a `Table` of cells, as they stand in it
    parsing/    type     cells of text become numbers, dates or categories
    columns/    encode   the chosen columns become a `Schema` and a tensor of rows; series/ lays those out in time
    splits/     split    the rows become training, validation and test parts, and the schema gets its scales
    batches.py  batch    a part becomes the batches that a Trainer reads

`tables`, `bundled`, `images` and `image_folder` are the sources that configs/data/ names. Stored runs hold those
names, so they must not move.
"""
