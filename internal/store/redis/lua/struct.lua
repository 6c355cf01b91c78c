-- Stands in for Redis's struct library where there is none, as on miniredis. It
-- knows only what these scripts use, all little-endian: B, H and I (unsigned, 1, 2 and 4
-- bytes), i7 (signed, 7 bytes), and cN (N bytes; c0 writes a whole string, and reads one
-- of the length just before it).

local sizes = {B = 1, H = 2, I = 4, i = 7}

local function pack(format, ...)
  local values, out, n = {...}, {}, 0
  for kind in string.gmatch(format, '%a') do
    n = n + 1
    local value = values[n]
    if kind == 'c' then
      out[#out + 1] = value
    else
      for _ = 1, sizes[kind] do
        local rest = math.floor(value / 256)
        out[#out + 1] = string.char(value - rest * 256)
        value = rest
      end
    end
  end
  return table.concat(out)
end

local function read(format, text, at)
  local values = {}
  at = at or 1
  for kind, digits in string.gmatch(format, '(%a)(%d*)') do
    local size = sizes[kind] or tonumber(digits)
    if size == 0 then size = table.remove(values) end
    if at + size - 1 > #text then error('data string too short') end
    local value = string.sub(text, at, at + size - 1)
    if kind ~= 'c' then
      local bytes = value
      value = string.byte(bytes, size)
      if kind == 'i' and value >= 128 then value = value - 256 end
      for i = size - 1, 1, -1 do value = value * 256 + string.byte(bytes, i) end
    end
    values[#values + 1] = value
    at = at + size
  end
  values[#values + 1] = at
  return unpack(values)
end

return {pack = pack, unpack = read}
