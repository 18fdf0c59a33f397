"""Reads and writes DICOM, volumes, slides, pictures, tables and TFRecords, as plain arrays and cells."""
