"""The SQLite file: rows, events, migrations and backups."""
