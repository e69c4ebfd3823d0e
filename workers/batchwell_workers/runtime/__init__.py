"""What a worker process needs for any job: its channel to the service, its status, timing and the sample cache."""
