"""What daemons and their clients send each other: the API's records and the workers' exchange."""
