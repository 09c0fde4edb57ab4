"""Objects in S3, or in a store that speaks it. boto3 is imported only for a request."""
