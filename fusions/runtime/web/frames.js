// The other half of frames.py.
export const ARRAYS = {
  float16: globalThis.Float16Array ?? Uint16Array,
  float32: Float32Array, float64: Float64Array, bool: Uint8Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
};

// A tensor becomes { type, dims, data }.
export function decode(buffer) {
  const end = 4 + new DataView(buffer).getUint32(0, true);
  const restore = (_, found) => !found?.span ? found : {
    type: found.tensor,
    dims: found.dims,
    data: new ARRAYS[found.tensor](buffer.slice(end + found.span[0], end + found.span[1])),
  };
  return JSON.parse(new TextDecoder().decode(buffer.slice(4, end)), restore);
}

export function encode(message) {
  const parts = [];
  let end = 0;
  const describe = (_, found) => {
    if (!ArrayBuffer.isView(found?.data)) return found;
    parts.push(found.data.slice());  // A copy, since a Blob takes no shared memory.
    return { tensor: found.type, dims: found.dims, span: [end, (end += found.data.byteLength)] };
  };
  const head = new TextEncoder().encode(JSON.stringify(message, describe));
  return new Blob([new Uint32Array([head.length]), head, ...parts]);
}
