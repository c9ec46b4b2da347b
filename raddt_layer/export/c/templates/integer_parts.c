/*# What the integer C of a tree and that of a controller share. Import it with its context. #*/
/*# Lines of the first comment. #*/
//% macro signals(array, names, scale)
//% for signal in names
 *   ${array}[${loop.index0}]  ${signal}
 *         scale ${scale.scale[loop.index0]|number}, offset ${scale.offset[loop.index0]|number}: it holds ${"%.5g"|format(scale.decode(-limit)[loop.index0])} to ${"%.5g"|format(scale.decode(limit)[loop.index0])}
//% endfor
//% endmacro

//% macro counting()
 * Each signal is a count: round((value - offset) * scale). Counts from -${limit} to ${limit} lie within the scale.
 * Clamp a count to the range of int16_t before you convert it. No sum can overflow, whatever the input.
//% endmacro

//% macro errors(array, error)
 * Error on the ${error.size|length} rows that it was scaled for, with the rounding of the inputs:
 *   ${error.is_moved.sum()} reach another leaf, and ${error.is_off.sum()} have an output beyond its tolerance.
//% for size in error.size.T
 *   ${array}[${loop.index0}]  mean ${"%.2g"|format(size.mean())}, largest ${"%.2g"|format(size.max())}, tolerance ${"%.2g"|format(error.tolerance[loop.index0])}
//% endfor
//% endmacro

/*# Initialisers, for a caller that converts. They are only macros, so the file itself has no float. #*/
//% macro scales(word, scale)
#define NAME_${word}_SCALES {${scale.scale|list|map("number")|join(", ")}}
#define NAME_${word}_OFFSETS {${scale.offset|list|map("number")|join(", ")}}
//% endmacro

//% macro clip()
static int32_t NAME_clip(int32_t value, int32_t low, int32_t high)
{
    return value < low ? low : value > high ? high : value;
}
//% endmacro
