from tdfs.arguments import NamedFunction as NamedFunction
from tdfs.arguments import check_picklable as check_picklable
from tdfs.arguments import integer as integer
from tdfs.arguments import name_of as name_of
from tdfs.arguments import plain as plain
from tdfs.arguments import positive as positive
from tdfs.arguments import proportion as proportion
