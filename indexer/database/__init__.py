"""The index file. All SQL, record ids and checksums of it are here, and nowhere else."""
