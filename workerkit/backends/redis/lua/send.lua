-- Appends messages, or keeps them in `delayed` for take.lua to append. Keys: see queue.lua.
-- ARGV: delay, body field, N labels, N bodies.

local delay, body_field, count = tonumber(ARGV[1]), ARGV[2], (#ARGV - 2) / 2
local arguments = ARGV -- quicker to reach than a global

local function entry(i)
  return body_field, arguments[2 + count + i], arguments[2 + i]
end

stamp()
if delay == 0 then
  append(count, entry)
  return 0
end

local at = after(delay)
local serial = call('HINCRBY', meta, 'serial', count) - count
if at < first_score(delayed) then ring() end
for i = 1, count do
  call('ZADD', delayed, at, string.format('%016d', serial + i) .. cmsgpack.pack(entry(i)))
end
return 0
