"""HDF5 and Zarr: trees of named arrays, of which those that share a first dimension are rows.

rows    which arrays are rows, where episodes start, and reading rows from chunks
hdf5    through h5py, with the conventions of robomimic and ALOHA
zarr    through zarr, from a folder or a zip
"""
