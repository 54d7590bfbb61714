-- Restarts leases, at the length in the consumer's name. Keys: see queue.lua.
-- ARGV: group, consumer, receipts. Returns the positions, from 0, of those not held.

local LAST_ID = '18446744073709551615-0'
local stale = {}

ignore_memory_limit()
if role == 'sole' and call('HGET', control, 'sole') == owner then
  -- Those who stand by sleep until the old time.
  if after(lease) < tonumber(call('HGET', control, 'sole_until')) then ring() end
  call('HSET', control, 'sole_until', after(lease))
end
local keys = held(2, #ARGV - 2)
for position = 1, #ARGV - 2 do
  local key = keys[position]
  if not key then
    stale[#stale + 1] = position - 1
  elseif is_copy(key) then
    gather(additions, 'ZADD', leases, after(lease), key)
  elseif call('XRANGE', stream, key, key)[1] then
    call('XCLAIM', stream, group, name, 0, key, 'JUSTID')
  else
    -- XCLAIM would drop a deleted entry's lease. An empty read shows that its holder is alive.
    call('XREADGROUP', 'GROUP', group, pending(key, key, 1)[1][2], 'STREAMS', stream, LAST_ID)
  end
end
flush()
if #stale < #ARGV - 2 then check_by(after(lease)) end
return stale
