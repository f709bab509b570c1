"""WebDataset's extensions for each kind of value, which reading and writing must agree on."""

TEXT = ("txt", "text", "transcript")
INTEGER = ("cls", "cls2", "index", "inx", "id")
JSON = ("json", "jsn")
TENBIN = ("ten", "tb")
MSGPACK = ("mp", "msg", "msgpack")
PICKLE = ("pkl", "pickle", "pyd")
TORCH = ("pt", "pth")
