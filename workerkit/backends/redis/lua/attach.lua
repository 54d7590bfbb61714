-- Makes the stream and the group if they are missing. Keys: see queue.lua.
-- ARGV: group, consumer, where a new group starts. Returns the last ID given to the group.

ignore_memory_limit()
local existed = stamp()
local fresh = call('HDEL', meta, 'fresh') == 1
local remembered = call('HGET', meta, 'groups')
remembered = remembered and cmsgpack.unpack(remembered) or {}

local function present()
  local names = {}
  for _, found in ipairs(records(call('XINFO', 'GROUPS', stream))) do names[found.name] = true end
  return names
end

local groups = existed and present() or {}
if existed and not next(groups) then
  -- With no group at all, the stream may have been deleted and made again by someone else.
  local oldest = call('XRANGE', stream, '-', '+', 'COUNT', 1)[1]
  if oldest and oldest[2][3] ~= LABEL then call('HDEL', meta, 'made') end
end

-- The subscribers of a deleted stream all come back at once, or the first to do so would trim
-- away what the others have not read.
for subscriber in pairs(remembered) do
  if not groups[subscriber] then
    if fresh then
      call('XGROUP', 'CREATE', stream, subscriber, 0, 'MKSTREAM')
    else
      remembered[subscriber] = nil
    end
  end
end

if not find_group() then
  local start = ARGV[3]
  if existed and start:find('-') then
    local newest = records({ call('XINFO', 'STREAM', stream) })[1]['last-generated-id']
    if precedes(newest, start) then start = 0 end -- a position in a stream that is gone
  end
  call('XGROUP', 'CREATE', stream, group, existed and start or 0, 'MKSTREAM')
end
remembered[group] = true
call('HSET', meta, 'groups', cmsgpack.pack(remembered))
return find_group()['last-delivered-id']
