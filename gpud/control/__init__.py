"""The controller: owns the SQLite state and decides."""
