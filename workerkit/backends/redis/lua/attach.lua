-- Makes the stream and the group if they are missing. Keys: see queue.lua.
-- ARGV: group, consumer, where a new group starts. Returns the last ID given to the group.

ignore_memory_limit()
local existed = stamp()
if not find_group() then
  -- With all its groups gone, the stream may have been deleted and made again by someone else.
  if existed and call('HGET', meta, 'grouped') and #call('XINFO', 'GROUPS', stream) == 0 then
    local oldest = call('XRANGE', stream, '-', '+', 'COUNT', 1)[1]
    if oldest and oldest[2][3] ~= LABEL then call('HDEL', meta, 'made') end
  end
  call('XGROUP', 'CREATE', stream, group, ARGV[3], 'MKSTREAM')
end
call('HSET', meta, 'grouped', 1)
return find_group()['last-delivered-id']
