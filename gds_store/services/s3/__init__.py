"""S3. botocore says where requests go and who makes them, and the core moves the bytes."""
