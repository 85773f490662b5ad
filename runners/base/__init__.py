"""What every part shares and that knows nothing of a cell: records, schemas and import paths."""
