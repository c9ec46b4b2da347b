/*# What the C asks of a chip: where its tables lie, how they are read, and checks that stop a build that cannot work.
    `to_c` promises the four macros to code that is appended to its file, as a controller's is. #*/
/* On AVR a plain constant is copied to RAM, and flash is read by instructions of its own. */
#ifdef __AVR__
#include <avr/pgmspace.h>
#if !defined(FLASHEND) && defined(__AVR_HAVE_ELPM__)
#error "NAME: -mmcu must name a chip that avr-libc knows, since the size of its flash decides how tables are read."
#elif defined(FLASHEND) && FLASHEND > 0xffff
/* Among the code, so that the program's other constants stay in the first 64 kB, where near reads reach them. */
#define NAME_TABLE __attribute__((section(".text.NAME.tables"), aligned(2)))
#define NAME_READ(kind, table, i) \
    pgm_read_##kind##_far((__extension__ pgm_get_far_address(table)) + (i) * sizeof *(table))
#else
#define NAME_TABLE PROGMEM
#define NAME_READ(kind, table, i) pgm_read_##kind(&(table)[i])
#endif
#else
#define NAME_TABLE
#define NAME_READ(kind, table, i) ((table)[i])
#endif

#if defined(__AVR__) && defined(FLASHEND)
#define NAME_HAS_FLASH(bytes) ((bytes) <= FLASHEND + 1)
#define NAME_HAS_RAM(bytes) ((bytes) <= RAMEND - RAMSTART + 1)
#else
#define NAME_HAS_FLASH(bytes) 1
#define NAME_HAS_RAM(bytes) 1
#endif

//% if real == "float"
#if FLT_MANT_DIG != 24 || FLT_MAX_EXP != 128
#error "NAME: float must be IEEE 754's 32-bit type, and with this compiler it is not."
#endif
typedef char NAME_float_must_have_32_bits[sizeof(float) == sizeof(uint32_t) ? 1 : -1];

//% elif real == "double"
#if DBL_MANT_DIG != 53 || DBL_MAX_EXP != 1024
#error "NAME: double must be IEEE 754's 64-bit type, and with this compiler it is not. Export with dtype='float'."
#endif
typedef char NAME_double_must_have_64_bits[sizeof(double) == sizeof(uint64_t) ? 1 : -1];

//% endif
#if !NAME_HAS_FLASH(${cost.table_bytes})
#error "NAME: the tables need ${cost.table_bytes} bytes of flash, more than this chip has. Export a smaller tree."
#endif
#if !NAME_HAS_RAM(${ram_bytes})
#error "NAME: x, y and the stack need ${ram_bytes} bytes of RAM, more than this chip has. Use fewer features or outputs."
#endif
/*# AVR's ptrdiff_t has 16 bits, so no array there can be larger. #*/
//% set largest = 32767
//% for key, table in tables.items() if table.nbytes > largest
#ifdef __AVR__
#error "NAME: the table NAME_${key} has ${table.nbytes} bytes, and an array on AVR at most ${largest}. Export a smaller tree."
#endif
//% endfor
