-- Settles the messages that are still held, then trims the stream. Keys: see queue.lua.
-- ARGV: group, consumer, trim ('yes', 'no' or 'ours'), N, N receipts to accept, and for each other
-- message: action, receipt, two values, F, F fields. The fields come from the client, since
-- someone may have deleted the entry. Returns the positions, from 0, of those not held.
--
--   'return'   state, delay
--   'bury'     annotations, death
--   'release'  '', ''

local stale = {}
local soonest = math.huge

local delete_copy, flush_copies = gathered({ 'HDEL', entries }, { 'HDEL', states })

local function remove(key, is_copy, later)
  end_lease(key, is_copy, later)
  if is_copy then delete_copy(key) end
end

local function move(action, key, is_copy, first, second, fields)
  local packed = not is_copy and cmsgpack.pack({ key, fields })
  if action == 'bury' then
    packed = packed or call('HGET', entries, key)
    call('XADD', dead, '*', 'entry', packed, 'annotations', first, 'death', second)
    return remove(key, is_copy)
  end
  local state, at = first, 0
  if action == 'release' then
    state = state_after(key, is_copy)
  else
    at = after(tonumber(second))
  end
  local copy = is_copy and key or store_copy(key, packed)
  call('HSET', states, copy, state)
  call('ZADD', due, at, copy)
  end_lease(key, is_copy)
  soonest = math.min(soonest, at)
end

local function oldest_unsettled(found)
  if found.pending > 0 then return call('XPENDING', stream, found.name, '-', '+', 1)[1][1] end
  local ms, sequence = found['last-delivered-id']:match('(%d+)-(%d+)')
  -- Lua cannot count in numbers of more digits; the last entry then stays until the next one.
  return ms .. '-' .. (#sequence < 14 and sequence + 1 or sequence)
end

local function trim()
  if call('EXISTS', stream) == 0 then return end
  local floor
  for _, found in ipairs(records(call('XINFO', 'GROUPS', stream))) do
    local id = oldest_unsettled(found)
    if not floor or precedes(id, floor) then floor = id end
  end
  if not floor then return end
  call('ZREMRANGEBYSCORE', large, '-inf', floor:match('%d+'))
  if ARGV[3] == 'yes' or (ARGV[3] == 'ours' and made) then call('XTRIM', stream, 'MINID', floor) end
end

ignore_memory_limit()
local any_alone = call('EXISTS', alone) == 1
local accepted = tonumber(ARGV[4])

-- Entries are mostly accepted in order, so one look at the pending list fences nearly all.
local known = {}
if accepted > 0 and ARGV[5]:byte() < 64 then
  for _, row in ipairs(pending(ARGV[5], '+', accepted, name)) do
    known[row[1]] = in_time(row, lease)
  end
end
local done = {} -- a message may be here twice
for i = 5, 4 + accepted do
  local key, is_copy = ARGV[i], false
  if not known[key] then key, is_copy = held(key) end
  if key and not done[key] then
    done[key] = true
    remove(key, is_copy, true)
    if any_alone then call('SREM', alone, key) end
  else
    stale[#stale + 1] = i - 5
  end
end
flush_leases()

local i, position = 5 + accepted, accepted
local expected = i <= #ARGV and first_score(due)
while i <= #ARGV do
  local fields = {}
  for j = 1, tonumber(ARGV[i + 4]) do fields[j] = ARGV[i + 4 + j] end
  local key, is_copy = held(ARGV[i + 1])
  if key then
    move(ARGV[i], key, is_copy, ARGV[i + 2], ARGV[i + 3], fields)
    if any_alone then call('SREM', alone, key) end
  else
    stale[#stale + 1] = position
  end
  i, position = i + 5 + #fields, position + 1
end
flush_copies()
if expected and soonest < expected then ring() end

trim()
return stale
