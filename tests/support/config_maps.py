"""ConfigMaps in memory, behind the calls of `KubeApi`."""

from poolkeeper.backends import kube_api


class ConfigMaps:
    def __init__(self):
        self.bodies = {}

    async def request(self, method, path, body=None, **_):
        path = f"{path}/{body['metadata']['name']}" if method == "POST" else path
        if method != "POST" and path not in self.bodies:
            raise kube_api.ApiError(kube_api.NOT_FOUND, "not found")
        if method == "DELETE":
            return self.bodies.pop(path)
        if body:
            self.bodies[path] = body | {"binaryData": dict(body["binaryData"])}
        return self.bodies[path]
