"""An S3 server on loopback."""

from moto.server import ThreadedMotoServer
from pyarrow import fs


class S3:
    def __init__(self):
        self._server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        self._server.start()
        self.address = "{}:{}".format(*self._server.get_host_and_port())

    def bucket(self, name):
        """Make one. The function returned gives a path's URL, whose password is `hush`."""
        query = f"scheme=http&region=us-east-1&endpoint_override={self.address}"
        url = f"s3://name:hush@{name}/{{}}?{query}".format
        fs.FileSystem.from_uri(url("") + "&allow_bucket_creation=true")[0].create_dir(name)
        return url

    def close(self):
        self._server.stop()
