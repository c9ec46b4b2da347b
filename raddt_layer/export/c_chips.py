"""What the C asks of a chip: where its tables lie, how they are read, and checks that stop a build that cannot work.

In the templates, @ stands for the model's name.
"""

from typing import Any

import numpy as np

from ..frozen.tree import FrozenTree
from .c_tables import c_type

# AVR's ptrdiff_t has 16 bits, so no array there can be larger.
_LARGEST_AVR_TABLE = 32767
# The stack of one call, without its arrays: up to 110 bytes of frames from avr-gcc -Os, and the float routines.
_CALL_BYTES = 160

# `to_c` promises these four macros to code that is appended to its file.
_MACROS = """\
/* On AVR a plain constant is copied to RAM, and flash is read by instructions of its own. */
#ifdef __AVR__
#include <avr/pgmspace.h>
#if !defined(FLASHEND) && defined(__AVR_HAVE_ELPM__)
#error "@: -mmcu must name a chip that avr-libc knows, since the size of its flash decides how tables are read."
#elif defined(FLASHEND) && FLASHEND > 0xffff
/* Among the code, so that the program's other constants stay in the first 64 kB, where near reads reach them. */
#define @_TABLE __attribute__((section(".text.@.tables"), aligned(2)))
#define @_READ(kind, table, i) pgm_read_##kind##_far((__extension__ pgm_get_far_address(table)) + (i) * sizeof *(table))
#else
#define @_TABLE PROGMEM
#define @_READ(kind, table, i) pgm_read_##kind(&(table)[i])
#endif
#else
#define @_TABLE
#define @_READ(kind, table, i) ((table)[i])
#endif

#if defined(__AVR__) && defined(FLASHEND)
#define @_HAS_FLASH(bytes) ((bytes) <= FLASHEND + 1)
#define @_HAS_RAM(bytes) ((bytes) <= RAMEND - RAMSTART + 1)
#else
#define @_HAS_FLASH(bytes) 1
#define @_HAS_RAM(bytes) 1
#endif"""
_MEMORY_CHECKS = """\
#if !@_HAS_FLASH({flash_bytes})
#error "@: the tables need {flash_bytes} bytes of flash, more than this chip has. Export a smaller tree."
#endif
#if !@_HAS_RAM({ram_bytes})
#error "@: x, y and the stack need {ram_bytes} bytes of RAM, more than this chip has. Use fewer features or outputs."
#endif"""
_TABLE_TOO_LARGE = """\
#ifdef __AVR__
#error "@: the table @_{table} has {nbytes} bytes, and an array on AVR at most {limit}. Export a smaller tree."
#endif"""
_FLOAT_CHECK = """\
#if FLT_MANT_DIG != 24 || FLT_MAX_EXP != 128
#error "@: float must be IEEE 754's 32-bit type, and with this compiler it is not."
#endif
typedef char @_float_must_have_32_bits[sizeof(float) == sizeof(uint32_t) ? 1 : -1];"""
_DOUBLE_CHECK = """\
#if DBL_MANT_DIG != 53 || DBL_MAX_EXP != 1024
#error "@: double must be IEEE 754's 64-bit type, and with this compiler it is not. Export with dtype='float'."
#endif
typedef char @_double_must_have_64_bits[sizeof(double) == sizeof(uint64_t) ? 1 : -1];"""


def preamble(tree: FrozenTree, real: Any, arrays: dict[str, np.ndarray]) -> str:
    """The macros for tables, then the checks of the number format and of the memory."""
    flash_bytes = sum(array.nbytes for array in arrays.values())
    parts = [
        _MACROS,
        _FLOAT_CHECK if c_type(real) == "float" else _DOUBLE_CHECK,
        _MEMORY_CHECKS.format(flash_bytes=flash_bytes, ram_bytes=_ram_bytes(tree, real)),
    ]
    for table, array in arrays.items():
        if array.nbytes > _LARGEST_AVR_TABLE:
            parts.append(_TABLE_TOO_LARGE.format(table=table, nbytes=array.nbytes, limit=_LARGEST_AVR_TABLE))
    return "\n\n".join(parts)


def _ram_bytes(tree: FrozenTree, real: Any) -> int:
    """The caller's x and y, and the stack of one call."""
    numbers = tree.n_features + tree.n_outputs + tree.leaf_bias.shape[1]
    if tree.input_clip is not None:
        numbers += tree.n_features
    if tree.columns is not None:  # the caller then holds these, and x lies on the stack
        numbers += len(tree.columns)
    return numbers * np.dtype(real).itemsize + _CALL_BYTES
