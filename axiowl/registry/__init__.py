"""The routes: hand-editable TSV files, the lookup order and the enrollment bar."""
