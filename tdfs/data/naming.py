from tdfs.decoding.nesting import check_distinct as check_distinct
from tdfs.decoding.nesting import nested_names as nested_names
