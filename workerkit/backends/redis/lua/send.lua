-- Appends messages, or keeps them in `delayed` for take.lua to append. Keys: see queue.lua.
-- ARGV: delay, body field, the labels' common start, N ids, N bodies.

local delay, body_field, label = tonumber(ARGV[1]), ARGV[2], ARGV[3]
local count = (#ARGV - 3) / 2

stamp()
if delay == 0 then
  append(count, function(i) return body_field, ARGV[3 + count + i], label .. ARGV[3 + i] end)
  return count
end

local at = after(delay)
local serial = call('HINCRBY', meta, 'serial', count) - count
if at < first_score(delayed) then ring() end
for i = 4, 3 + count do
  local fields = cmsgpack.pack(body_field, ARGV[i + count], label .. ARGV[i])
  call('ZADD', delayed, at, string.format('%016d', serial + i - 3) .. fields)
end
return count
