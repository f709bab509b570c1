"""A bucket on the server that the fixture `s3` starts."""

import uuid

SECRET = "dummy-secret-key"


class Bucket:
    def __init__(self):
        import boto3

        self.client, self.name = boto3.client("s3"), uuid.uuid4().hex
        self.url = f"s3://{self.name}"
        self.client.create_bucket(Bucket=self.name)

    def upload(self, folder):
        for file in folder.glob("[!.]*"):
            self.client.put_object(Bucket=self.name, Key=f"set/{file.name}", Body=file.read_bytes())
