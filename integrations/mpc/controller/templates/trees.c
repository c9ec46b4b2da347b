/*# The files of a law's trees, in floats or in integers, and what the rest of the file takes from them. #*/
//% for tree in trees
${tree}
//% endfor
/* The tables below are kept and read as the trees' are: on AVR, in flash. Bounds are the rows 0, low, and 1, high. */
#define NAME_TABLE NAME_tree0_TABLE
#define NAME_READ(kind, table, i) NAME_tree0_READ(kind, table, i)

#if !NAME_tree0_HAS_FLASH(${nbytes})
#error "NAME: the tables need ${nbytes} bytes of flash, more than this chip has. Distil with a smaller max_bytes."
#endif
