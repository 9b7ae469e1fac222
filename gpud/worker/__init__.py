"""A worker: owns devices, and makes them hold what the controller asks for."""
