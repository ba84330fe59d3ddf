"""What a frame or an object holds, by name, and what can be measured of a value."""

import struct
from typing import NamedTuple

from hangdoctor.knowledge.variables import library_objects
from hangdoctor.model.variables import MODULE, Measure
from hangdoctor.observe.cpython.interpreter import PythonFrame, variable_slots
from hangdoctor.observe.cpython.objects import HEAP_TYPE, Objects
from hangdoctor.observe.cpython.state.classes import Classes
from hangdoctor.observe.cpython.variables import tensors
from hangdoctor.observe.memory import cxx

DICTS = ("dict", "collections.OrderedDict", "collections.defaultdict", "Counter")
SEQUENCES = ("list", "tuple")
TENSORS = ("Tensor", "Parameter")
_IS_A_TYPE, _IS_A_DICT = 1 << 31, 1 << 29
_MOST_NESTING = 6


class Measured(NamedTuple):
    measure: Measure
    value: str


class Members:
    def __init__(self, objects: Objects) -> None:
        self.objects, self.classes = objects, Classes(objects)
        self._native_classes, self._known = cxx.Classes(), library_objects()

    def of_frame(self, frame: PythonFrame) -> dict[str, int]:
        """Return a frame's bound locals. A module's variables are its globals."""
        slots = variable_slots(self.objects, frame) if frame.function != MODULE else {}
        held = ((name, self.objects.reference(slot)) for name, slot in slots.items() if name.isidentifier())
        values = ((name, self.objects.unboxed(address)) for name, address in held if address)
        return {name: address for name, address in values if address}

    def closure(self, function: int) -> dict[str, int]:
        """Return the bound variables that a function has from the functions around it."""
        objects = self.objects
        closure = objects.field(function, "function_closure")
        cells = objects.items(closure) if closure else ()
        if not cells or len(cells) != objects.length(closure):
            return {}
        # From Python 3.11 one table has the names of all the code's variables, and these are its last.
        table = "code_free" if "code_free" in objects.layout else "code_variables"
        names = objects.field(objects.field(function, "function_code"), table)
        own = objects.items(names)[objects.length(names) - len(cells) :]
        values = ((objects.text(name), objects.unboxed(cell)) for name, cell in zip(own, cells, strict=False))
        return {name: address for name, address in values if address}

    def globals_of(self, frame: PythonFrame) -> dict[str, int]:
        return self.objects.named(self.objects.field(frame.address, "frame_globals"))

    def is_class(self, address: int) -> bool:
        return bool(self.objects.type_of(address).flags & _IS_A_TYPE)

    def is_dict(self, address: int) -> bool:
        return bool(self.objects.type_of(address).flags & _IS_A_DICT)

    def attributes(self, address: int) -> dict[str, int]:
        """Return the attributes of an instance, a module or a class. A property is not run, and so has no value."""
        objects, kind = self.objects, self.objects.type_of(address)
        if self.is_class(address):
            return self.classes.members(address)
        if kind.name in ("module", "types.SimpleNamespace"):
            return objects.named(objects.memory.word(address + objects.header))
        if not kind.flags & HEAP_TYPE:
            return {}
        own = objects.attributes(address) or self.classes.attributes(address)
        for table in self._known.member_tables:
            if table in own and self.is_dict(own[table]):
                own = objects.named(own.pop(table)) | own
        return own

    def unwrapped(self, address: int) -> int:
        path = self._known.wrappers.get(self.objects.type_name(address))
        return (path and self.objects.follow(address, path)) or address

    def scalar(self, address: int) -> str | None:
        """Return a number, a flag or None as Python writes it."""
        objects, kind = self.objects, self.objects.type_name(address)
        if kind == "NoneType":
            return "None"
        if kind in ("float", "numpy.float64"):
            return repr(struct.unpack("<d", objects.memory.read(address + objects.header, 8))[0])
        if kind in ("numpy.bool", "numpy.bool_"):
            return repr(objects.memory.read(address + objects.header, 1) != b"\0")
        number = objects.number(address) if kind in ("int", "bool") else objects.numpy_number(address)
        if number is None:
            return None
        return repr(bool(number) if kind == "bool" else number)

    def shape(self, address: int) -> tuple[int, ...] | None:
        kind = self.objects.type_name(address)
        if kind in TENSORS:
            return tensors.tensor_shape(self.objects, self._native_classes, address)
        return tensors.array_shape(self.objects, address) if kind == "numpy.ndarray" else None

    def length(self, address: int) -> int | None:
        """Return what len() would, for the classes in which that is known without running any code."""
        objects, kind = self.objects, self.objects.type_name(address)
        if kind in (*SEQUENCES, *DICTS, "collections.deque"):
            return objects.length(address)
        if kind in ("set", "frozenset"):
            return objects.memory.word(address + objects.header + 8)
        if kind == "range":
            return self._count(objects.memory.word(address + objects.header + 24))
        return self._library_length(address, _MOST_NESTING)

    def _count(self, address: int | None, nesting: int = 0) -> int | None:
        """Return a whole number itself, and of anything else its length."""
        if not address:
            return None
        if self.objects.type_name(address) == "int":
            number = self.objects.number(address)
            return None if number is None else int(number)
        if shape := self.shape(address):
            return shape[0]
        is_plain = not self.objects.type_of(address).flags & HEAP_TYPE or self.is_dict(address)
        return self.length(address) if is_plain else self._library_length(address, nesting - 1)

    def _library_length(self, address: int, nesting: int) -> int | None:
        """Return the length of one of torch's containers, datasets, samplers or loaders, as torch 2.13 works it out."""
        objects, kind = self.objects, self.objects.type_name(address)
        is_known = kind in (*self._known.lengths, "DataLoader", "BatchSampler", "RandomSampler", "TensorDataset")
        if nesting <= 0 or not is_known or not self.classes.of(address).module.startswith("torch."):
            return None
        own = objects.attributes(address)
        match kind:
            case "DataLoader":
                batched = objects.type_name(own.get("batch_sampler", 0)) != "NoneType"
                return self._count(own.get("batch_sampler" if batched else "sampler"), nesting)
            case "BatchSampler":
                samples, size = self._count(own.get("sampler"), nesting), self._count(own.get("batch_size"))
                if samples is None or not size:
                    return None
                return samples // size if self.scalar(own.get("drop_last", 0)) == "True" else -(-samples // size)
            case "RandomSampler":
                is_given = objects.type_name(own.get("_num_samples", 0)) != "NoneType"
                return self._count(own.get("_num_samples" if is_given else "data_source"), nesting)
            case "TensorDataset":
                return self._count(next(iter(objects.items(own["tensors"], 1)), None)) if "tensors" in own else None
        return self._count(own.get(self._known.lengths[kind]), nesting)

    def measured(self, address: int) -> Measured:
        if (value := self.scalar(address)) is not None:
            return Measured("value", value)
        if (shape := self.shape(address)) is not None:
            return Measured("shape", str(list(shape)))
        if (length := self.length(address)) is not None:
            return Measured("batches" if self.objects.type_name(address) == "DataLoader" else "length", str(length))
        return Measured("object", "")
